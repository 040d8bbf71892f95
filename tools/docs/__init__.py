"""What the manual is made with. From the checkout: python -m tools.docs TOOL ...

MkDocs itself runs `site_pages.py`.
"""

TOOLS = {
    "tutorial": "the tutorial's notebook and pictures",
    "regression": "the picture of the regression band",
}
