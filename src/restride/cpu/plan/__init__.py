"""The CPU planner, which turns passes into a schedule. It sees only integers and a `Machine`, and compiles nothing."""
