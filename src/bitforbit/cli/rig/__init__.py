"""`bitforbit rig`"""
