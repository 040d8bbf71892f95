"""Time and memory. From the checkout, on an idle machine: python -m tools.benchmarks TOOL ..."""

TOOLS = {
    "commands": "every command, beside its limit, a peer and an earlier release",
    "sampling": "from an image to its maps, against the textbook loop and other libraries",
    "scale": "how whole commands grow with their input",
    "findings": "what finding regions and objects costs on a raster, against a one-pass run",
    "export": "an exported file against its bare network",
    "segmenter": "su.Segmenter on an array, against the evaluator on its tensor",
    "overlapping": "what overlapping classes cost",
}
