"""A run across sites, as a program sees it that is no site."""
