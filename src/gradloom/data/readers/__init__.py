"""One reader for each file format. A reader yields (line number, record), with a `BadRecord` for a bad one."""
