"""Will this device finish the round?"""
