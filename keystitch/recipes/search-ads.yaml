# A responsive search ad for each row, in the columns Headline 1 to 15 and Description 1 to 4:
#   keystitch generate ad-groups.csv --recipe search-ads --out ads.csv
# A row needs a keyword or a product's name, and the facts that the ad may state. Cells that are filled are kept.
name: search-ads
decode:
  ad_length: true
fields:
  Headline:
    instruction: Write a headline for a search ad.
    source: &facts |
      name: {Keyword|Title|Name|Ad group}
      {Facts|Body (HTML)|Description}
    form: phrase
    max_chars: 30
    avoid: ["!"]
    count: 15
  Description:
    instruction: Write one sentence for a search ad.
    source: *facts
    max_chars: 90
    count: 4
