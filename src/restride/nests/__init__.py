"""Loop nests that cover a tensor, and their strides in each operand. All back ends plan from these."""
