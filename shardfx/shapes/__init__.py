"""The shapes of a call's inputs: padding them, and finding the program that serves them."""
