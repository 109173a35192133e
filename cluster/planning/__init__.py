"""`paceline simulate`: the capacity planner."""
