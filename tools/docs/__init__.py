"""What the manual is made with. From the checkout: python -m tools.docs TOOL ...

MkDocs itself runs `site_pages.py`.
"""

TOOLS = {
    "reference": "the pages of flags and of Python names",
    "tutorial": "the tutorial's notebook and pictures",
    "regression": "the picture of the regression band",
}
