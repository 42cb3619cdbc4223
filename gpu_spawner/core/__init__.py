"""The rules, as plain functions over frozen records: no I/O and no clock."""
