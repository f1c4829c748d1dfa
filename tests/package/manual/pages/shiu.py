"""Synthetic files for the examples of guides/shiu.md."""

import pandas as pd


def prepare():
    ids = [720575940627652358, 720575940635872101, 720575940635872200]
    pd.DataFrame({"Completed": True}, index=ids).to_csv("2023_03_23_completeness_630_final.csv")
    edges = {"Presynaptic_Index": [0, 1], "Postsynaptic_Index": [2, 2], "Excitatory x Connectivity": [90, 70]}
    pd.DataFrame(edges).to_parquet("2023_03_23_connectivity_630_final.parquet")
