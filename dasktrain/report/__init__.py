"""What a fit measured: tables, a summary, a plot and a page."""
