"""The project's own rules, its manual and examples, and the means by which it is tested."""
