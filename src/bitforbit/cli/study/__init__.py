"""`bitforbit study`"""
