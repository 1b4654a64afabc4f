"""Clinical safety rules: plausibility, assertion status and emergency signs."""
