"""STAR column labels that several modules share."""

ANGLES = ("rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi")
ORIGINS = ("rlnOriginXAngst", "rlnOriginYAngst", "rlnOriginZAngst")  # 2D images have no Z
PIXEL_ORIGINS = ("rlnOriginX", "rlnOriginY", "rlnOriginZ")
PICK_COORDINATES = ("rlnCoordinateX", "rlnCoordinateY", "rlnCoordinateZ")
DEFOCUS_LABELS = ("rlnDefocusU", "rlnDefocusV", "rlnDefocusAngle")
# RELION and Scipion require these columns, even for images without a CTF.
DEFAULT_MICROSCOPE = {
    "rlnVoltage": "300",
    "rlnSphericalAberration": "2.7",
    "rlnAmplitudeContrast": "0.1",
}
PIXEL_SIZE = "rlnImagePixelSize"
OPTICS_GROUP = "rlnOpticsGroup"
BEAM_TILT = ("rlnBeamTiltX", "rlnBeamTiltY")
MAGNIFICATION_MATRIX = ("rlnMagMat00", "rlnMagMat01", "rlnMagMat10", "rlnMagMat11")
PHASE_FLIPPED = "rlnCtfDataArePhaseFlipped"
PREMULTIPLIED = "rlnCtfDataAreCtfPremultiplied"
CTF_CORRECTED = "rlnCtfDataAreCtfCorrected"
VISIBLE_TILTS = "rlnTomoVisibleFrames"  # only tables of 2D tilt stacks have it
# The flags of images that were filtered after extraction, with a description for messages.
CTF_FLAGS = {
    PHASE_FLIPPED: "phase-flipped",
    PREMULTIPLIED: "CTF-premultiplied",
    CTF_CORRECTED: "CTF-corrected",
}
