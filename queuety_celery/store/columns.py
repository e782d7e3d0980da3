"""Column types and table options, shared by the tables and their migrations."""

from typing import Any

from sqlalchemy import VARBINARY, BigInteger, Integer, LargeBinary, String, Text
from sqlalchemy.dialects.mysql import LONGTEXT
from sqlalchemy.types import TypeEngine

Word = String
SERIAL = BigInteger().with_variant(Integer(), "sqlite")
PAYLOAD = Text().with_variant(LONGTEXT(), "mysql", "mariadb")
TABLE_OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}.items()
}


def binary(length: int) -> TypeEngine[bytes]:
    return LargeBinary().with_variant(VARBINARY(length), "mysql", "mariadb")


NAME = binary(255)
