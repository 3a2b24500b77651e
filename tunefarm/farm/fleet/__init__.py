"""A job's boards: leasing, admitting and watching them, and handing them work."""
