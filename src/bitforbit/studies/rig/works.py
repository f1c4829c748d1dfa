from bitforbit.studies.rig.workloads import *  # noqa: F403
