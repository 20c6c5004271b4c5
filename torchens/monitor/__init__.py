"""Following a fit: its steps as events, and the held-out rows that it is scored and stopped by."""
