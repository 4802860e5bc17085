"""The intermediate representation: passes of loops over arrays, and the expressions that they store."""
