create table stock (item text primary key, units integer not null);
insert into stock values ('book', 10), ('lamp', 10), ('fireworks', 10);
