# A page title and a meta description for each product of a shop's export:
#   keystitch generate products.csv --recipe seo --out filled.csv
# Names that are parted by | are those of different shops. The first one that the file has is used.
name: seo
fields:
  "SEO Title|meta_title|Meta: _yoast_wpseo_title|Meta: rank_math_title":
    instruction: Write a page title for this product.
    source: &facts |
      name: {Title|Name}
      {Body (HTML)|Description|Short description}
    keywords: ["{Title|Name}"]
    form: phrase
    max_chars: 60
  "SEO Description|meta_description|Meta: _yoast_wpseo_metadesc|Meta: rank_math_description":
    instruction: Write a meta description for this product.
    source: *facts
    keywords: ["{Title|Name}"]
    min_chars: 70
    max_chars: 160
