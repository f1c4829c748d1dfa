"""What a published study found in the real MaleCNS v1.0. The report sets it beside what the audit finds."""

CELLS = {
    "photoreceptors": 6_091,
    "optic": 89_403,
    "projection": 9_203,
    "sensory": 6_091,
    "first order": 23_707,
    "second order": 81_483,
    "higher visual": 4_407,
    "central brain": 50_717,
    "lamina": 14_929,
    "medulla": 50_994,
    "lobula": 1_655,
    "lobula plate": 14_340,
    "unassigned": 7_485,
}
SPIKES = {"A": 27_585, "B": 16_871}
