"""The two builders, by the names that specs and pip know them by."""

CLASSIC = "tensorrt"
RTX = "tensorrt-rtx"

EXTRAS = {CLASSIC: "tensorrt", RTX: "rtx"}
"""For each builder, the extra of enginebuild that installs it."""

RTX_CAPABILITIES = (75, 80, 86, 89, 120, 121)
"""The compute capabilities that RTX can build for without the card."""
