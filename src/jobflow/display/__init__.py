"""How values look in a terminal and in a notebook: one small model, drawn as text or as HTML."""
