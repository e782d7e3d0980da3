"""All the SQL: the tables, the statements by table, transactions and migrations."""
