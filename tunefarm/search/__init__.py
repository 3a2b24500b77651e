"""What to measure next: the cost model, proposals and the budget across tasks."""
