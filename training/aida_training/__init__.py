"""Networks, case tables, data splits and fitting."""
