from alembic import context

attributes = context.config.attributes
context.configure(connection=attributes["connection"], version_table=attributes["prefix"] + "version")
with context.begin_transaction():
    context.run_migrations(prefix=attributes["prefix"])
