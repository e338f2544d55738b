"""`tokenloom init`: sample the input, choose settings that suit it, and write them as a recipe."""
