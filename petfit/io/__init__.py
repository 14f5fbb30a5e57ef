"""Read users' files into a `Dataset`, and settings files into a `Request`.

`files`, `cells`, `headers`, `dialects` and `tables` turn bytes into tables of named columns. On
those, `tissue` reads images and regional TACs, `blood` reads blood tables, and `bids` reads
sidecars and finds a scan's related files. `identity` checks that the files are of one scan, and
`dataset` assembles them. Many error messages here have no subject ("is empty."), because the
caller prefixes the file's path with `prefix_read_errors`.
"""
