"""`peak_budget`: watches a forward pass, plans each stretch of it, and runs that plan."""
