from seg_uncertainty.data.channel_files import numbered_cases

__all__ = ["numbered_cases"]
