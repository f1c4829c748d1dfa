"""`bitforbit brain`"""
