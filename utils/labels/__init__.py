"""The label types. Each says how its labels are read, warped, collated, scored, drawn and written."""
