class Marker:
    def __init__(self, compressor, name): pass
    def enter(self): pass
    def leave(self): pass
