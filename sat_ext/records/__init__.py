"""What the package stores, with each format's version and migrations. Nothing here needs torch."""
