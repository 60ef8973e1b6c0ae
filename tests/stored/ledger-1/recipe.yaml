fields:
  Blurb: {instruction: Describe it., source: "{Body}", keywords: ["{Title}"], max_chars: 90, grounded: false}
