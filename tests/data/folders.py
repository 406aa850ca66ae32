"""A data set in the Hub's directory layout."""

import pandas as pd


def two_configurations(directory, **texts_by_config):
    """Writes a data set with one configuration for each keyword argument."""
    directory.mkdir()
    header = "configs:\n"
    for name, texts in texts_by_config.items():
        frame = pd.DataFrame({"id": range(len(texts)), "body": texts})
        frame.to_parquet(directory / f"{name}.parquet")
        header += f"- config_name: {name}\n  data_files: {name}.parquet\n"
    (directory / "README.md").write_text(f"---\n{header}---\n")
    return directory
