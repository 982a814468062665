"""OSMOSIS: fair sharing of an on-path SmartNIC's cores and IO among tenants."""

PAPER = (
    "Khalilov, Chrapek, Shen, Vezzu, Benz, Di Girolamo, Schneider, De Sensi, Benini and Hoefler. "
    "OSMOSIS: Enabling Multi-Tenancy in Datacenter SmartNICs. USENIX ATC 2024"
)
LINK = "https://www.usenix.org/conference/atc24/presentation/khalilov"
