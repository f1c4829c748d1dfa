from bitforbit.studies.softmax.storage import load

__all__ = ["load"]
