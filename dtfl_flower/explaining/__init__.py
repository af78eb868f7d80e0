"""Why a device was or was not invited to a round."""
