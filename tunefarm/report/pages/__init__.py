"""The HTML that the report and the dashboard share."""
