"""What differs between makers of GPUs. Rules ask a node's vendor, and never which one it is."""

from preflight.agent.records.gpu import VendorName
from preflight.models.vendors.amd import Amd
from preflight.models.vendors.nvidia import Nvidia
from preflight.models.vendors.vendor import Vendor

VENDORS: dict[VendorName, Vendor] = {vendor.key: vendor for vendor in (Nvidia(), Amd())}
