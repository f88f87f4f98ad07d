"""report.html: one page, with nothing outside it, of a model's scores and its errors."""
