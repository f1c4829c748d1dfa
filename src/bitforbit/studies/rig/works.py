from bitforbit.studies.rig.workloads import *  # noqa: F403
from bitforbit.studies.rig.workloads import Deviation, deviation

Miss, miss = Deviation, deviation
