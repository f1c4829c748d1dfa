from bitforbit.studies.fuse.torchscript.samples import SAMPLES

__all__ = ["SAMPLES"]
