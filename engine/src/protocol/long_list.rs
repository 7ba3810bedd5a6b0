//! Reading a list that has an entry for each row of a table, and so may not fit in memory.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

/// For `#[serde(deserialize_with)]`. It fails where serde's own code would abort the process.
pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(ListVisitor(PhantomData))
}

/// The same, for a list that may be absent.
pub(crate) fn deserialize_option<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<u16>>, D::Error> {
    #[derive(serde::Deserialize)]
    struct List(#[serde(deserialize_with = "deserialize")] Vec<u16>);
    Ok(Option::deserialize(deserializer)?.map(|List(list)| list))
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<Vec<T>, A::Error> {
        let no_memory = |_| A::Error::custom("there is not enough memory for a list of rows");
        let mut list = Vec::new();
        // Postcard gives no hint that is larger than the rest of the message.
        list.try_reserve_exact(entries.size_hint().unwrap_or(0)).map_err(no_memory)?;
        while let Some(entry) = entries.next_element()? {
            list.try_reserve(1).map_err(no_memory)?;
            list.push(entry);
        }
        Ok(list)
    }
}
