"""Calibrant beside its peers. Importing this turns their telemetry off."""

import os
import sys

os.environ.update(DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None
