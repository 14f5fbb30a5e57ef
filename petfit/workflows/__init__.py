"""The work of each command, from input paths to saved or returned results.

A workflow reads a data set, calls the library and stores what it returns. It holds no statistics
and parses no command line.
"""
