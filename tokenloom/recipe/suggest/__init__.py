"""How `tokenloom init` gets from a sample of text to a recipe.

`init` chooses three reading options, unless the user does: `chat`, where the records are
conversations; `text_field`, where there is no `text` and one field has three times the prose of any
other; and `document`, where whole files would give under ten documents.

`init` turns on `drop_repeated_lines` if such a line is in a fifth of the sample's documents, if
those lines are 5% of its text, or if a PDF has running heads. It sets `language` if one has 60% of
the text and another 3%. It warns if most of a folder's files would be skipped, not counting the
pictures and styles of web pages.
"""
