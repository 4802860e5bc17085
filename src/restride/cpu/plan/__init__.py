"""From a problem to a schedule. The planner sees only integers and a `Machine`, and compiles nothing."""
