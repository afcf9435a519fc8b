"""Reading rows from files, as people and spreadsheets save them."""
